"""The terms in the JSON that labelling tools write: COCO's files, and Label Studio's and VIA's cells."""

from typing import Any


def is_coco(content: dict[str, Any]) -> bool:
    return all(isinstance(content.get(key), list) for key in ("images", "annotations", "categories"))


def coco_records(content: dict[str, Any]) -> list[dict[str, Any]]:
    """A record for each image, with the names of its annotations' categories as its terms."""
    names = {category["id"]: category["name"] for category in content["categories"]}
    terms: dict[Any, list[str]] = {image["id"]: [] for image in content["images"]}
    for annotation in content["annotations"]:
        segments = annotation.get("segments_info", [annotation])  # the panoptic layout has several
        terms[annotation["image_id"]] += [names[segment["category_id"]] for segment in segments]
    return [
        {"image": image["file_name"], "terms": terms[image["id"]]} | _own_fields(image)
        for image in content["images"]
    ]


def _own_fields(image: dict[str, Any]) -> dict[str, Any]:
    """Such as a patient's id."""
    return {key: value for key, value in image.items() if key != "file_name" and isinstance(value, str | int)}


def chosen_terms(value: Any) -> list[str] | None:
    """What was chosen in one parsed cell, or None if its layout is of no known tool.

    >>> chosen_terms({"choices": ["cat", "dog"]}), chosen_terms([{"x": 3, "rectanglelabels": ["cow"]}])
    (['cat', 'dog'], ['cow'])
    >>> chosen_terms({"animals": {"cat": True, "dog": False}}), chosen_terms({"x": 3})
    (['cat'], None)
    """
    if isinstance(value, list):
        parts = [chosen_terms(item) for item in value]
        return None if None in parts else [term for part in parts for term in part or ()]
    if not isinstance(value, dict):
        return [str(value)]
    if "taxonomy" in value:
        return [str(path[-1]) for path in value["taxonomy"]]
    if keys := [key for key in value if key.endswith(("choices", "labels"))]:
        return chosen_terms([value[key] for key in keys])
    if all(isinstance(ticked, bool) for ticked in value.values()):
        return [term for term, ticked in value.items() if ticked]
    return chosen_terms(*value.values()) if len(value) == 1 and not _is_number(*value.values()) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
