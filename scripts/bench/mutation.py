"""Valid files for each parser that we wrote, and a way to damage them."""

import random
import warnings
from pathlib import Path

from torchmil import InputError
from torchmil.io import read_bags, read_labels
from torchmil.io.outlines.folders import read_mask_values

_ARFF = (
    "@relation r\n@attribute id {p,q}\n@attribute bag relational\n@attribute a numeric\n@attribute b {u,v}\n"
    "@end bag\n@attribute c {0,1}\n@attribute d {x,y,z}\n@data\np,'1,u\\n2,v',1,x,{2}\nq,\"3,u,\",0,?\n"
)
SEEDS = [
    (read_labels, ".csv", 'Title\nimage,terms,patient\na.jpg,"sky, cow",p1\nb.jpg,sky|road,p2\nc.jpg,,p2\n'),
    (read_labels, ".csv", ";file;sky;cow\n0;a.jpg;1;\n1;b.jpg;no;x\n"),
    (read_labels, ".csv", "image\tterm\tpresent\n1\tsky\t1\n1\tcow\t0\n"),
    (read_labels, ".json", '{"a.jpg": ["sky", "cow"], "b.jpg": {"sky": 1}, "c.jpg": null}'),
    (read_labels, ".jsonl", '{"image": "a", "terms": ["sky"]}\n{"image": 2, "terms": "cow"}\n'),
    (read_mask_values, ".csv", "value,term\n1,sky\n2,cow\n"),
    (read_bags, ".arff", _ARFF),
    (read_bags, ".csv", "label,bag,f1,f2\n1,a,0.5,2\n0,b,1e3,4\n"),
    (read_bags, ".data", "M-1,1_1,4,5,1.\nN-2,2_1,6,7,0.\n"),
]
_PIECES = [
    *(bytes([byte]) for byte in b",;|\t\n\r\"'\\{}[]:?%# 019-.x\0\xff\xe9"),
    *(
        b"\xff\xfe",
        b"nan",
        b"1e999",
        b"9" * 30,
        b"@data\n",
        b"@end\n",
        b"sep=",
        b"image",
        b"terms",
        b"null",
        b"\\ud800",
    ),
]


def parse_damaged(seed: int, folder: Path) -> bool:
    """Damage one file and read it. True for a result, False for our own error; anything else is raised."""
    rng = random.Random(seed)
    read, suffix, text = rng.choice(SEEDS)
    content = bytearray(text.encode(rng.choice(["utf-8"] * 9 + ["utf-16"])))
    for _ in range(rng.choice([1, 1, 2, 4, 12])):
        at, other = (rng.randrange(len(content) + 1) for _ in range(2))
        content[at : at + rng.choice([0, 0, 1, 1, 3, 20])] = rng.choice(
            [b"", rng.choice(_PIECES), content[other : other + 15]]
        )
    path = folder / f"damaged{suffix}"
    path.write_bytes(content)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            read(path)
    except InputError:
        return False
    return True
