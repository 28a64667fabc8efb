"""The forms in which models write tool calls. A family names its own."""

from vlserve.serving.tools.format import ToolFormat
from vlserve.serving.tools.function_tags import FunctionTags
from vlserve.serving.tools.hermes import Hermes

__all__ = ["FORMATS", "ToolFormat"]

FORMATS: dict[str, type[ToolFormat]] = {"hermes": Hermes, "function_tags": FunctionTags}
