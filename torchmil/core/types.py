"""Names for the loose forms that arguments and stored settings take."""

from collections.abc import Hashable
from typing import Any

Record = dict[str, Any]
"""What a JSON object holds, such as a stage's settings, a file's header or some scores."""

Grade = Hashable
"""One value of an ordinal outcome: a number or a name."""
