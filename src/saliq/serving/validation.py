"""Reading a request's JSON, and saying what is wrong with it."""

import codecs
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json, to_json

from saliq.serving import limits
from saliq.serving.errors import ApiError, shortened

UNSUPPORTED = "unsupported_parameter"
# Hints to a provider's billing, logs and caches, wherever they are. None changes a reply.
_HINTS = frozenset(
    {
        "cache_control",
        "cache_salt",
        "client_metadata",
        "include_obfuscation",
        "metadata",
        "prediction",
        "prompt_cache_breakpoint",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
# In objects that are not of several kinds, and so have no tag.
_TYPES_THAT_ARE_FIELDS = ("function", "json_schema")


class ApiObject(BaseModel):
    """Fields that it does not know are refused, unless they are `null`."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    # Unsupported fields, with the value by which a client asks for nothing.
    idle: ClassVar[dict[str, Any]] = {}
    # Fields that change no reply.
    ignored: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON in UTF-8: {error}.") from None
        return cls.of(given)

    @classmethod
    def of(cls, given: Any) -> Self:
        try:
            found = cls.model_validate(given)
        except ValidationError as error:
            raise _explained(error, given) from None
        found.check()
        return found

    def check(self) -> None:
        """Whether the fields of a whole request agree."""

    @model_validator(mode="before")
    @classmethod
    def _keep_known(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise PydanticCustomError("object_type", "Input should be an object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        asked = {
            name: value for name, value in given.items() if value not in (None, cls.idle.get(name))
        }
        for name in asked:
            if not (name in known or name in _HINTS or name in cls.ignored):
                raise PydanticCustomError(UNSUPPORTED, "Not supported", {"name": shortened(name)})
        return asked


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def as_typed(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


def _within_limits(schema: dict[str, Any]) -> dict[str, Any]:
    if len(to_json(schema)) > limits.SCHEMA_BYTES:
        raise ValueError(f"A schema may have at most {limits.SCHEMA_BYTES:,} bytes")
    if _referrers(schema, depth=1) > limits.SCHEMA_REFERRERS:
        most = limits.SCHEMA_REFERRERS
        raise ValueError(f"A schema may have at most {most} objects with a `$ref` in or below them")
    return schema


def _referrers(value: Any, depth: int) -> int:
    """How many objects lead to a reference. Depth and width are checked on the way."""
    if not isinstance(value, dict | list):
        return 0
    if depth > limits.SCHEMA_DEPTH:
        raise ValueError(f"A schema may be nested at most {limits.SCHEMA_DEPTH} deep")
    if len(value) > limits.SCHEMA_MEMBERS:
        raise ValueError(f"An object or list may have at most {limits.SCHEMA_MEMBERS:,} members")
    if isinstance(value, list):
        return sum(_referrers(one, depth + 1) for one in value)
    below = sum(_referrers(one, depth + 1) for one in value.values())
    return below + 1 if below or "$ref" in value else 0


JsonSchema = Annotated[dict[str, Any], AfterValidator(_within_limits)]


def _explained(error: ValidationError, given: Any) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    if first["loc"][:1] == ("prompt",) and len(first["loc"]) > 1:
        return ApiError(400, "A prompt must be a string or a list of token ids.", "prompt")
    steps = _steps_in(given, first["loc"][:-1] if first["type"] == "missing" else first["loc"])
    if first["type"] == "missing":
        steps.append(first["loc"][-1])
    if first["type"] == UNSUPPORTED:
        steps.append(first["ctx"]["name"])
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    param = shortened(param.removeprefix("."))
    if first["type"] == UNSUPPORTED:
        return ApiError(400, f"`{param}` is not supported.", param, UNSUPPORTED)
    if first["type"] in ("union_tag_invalid", "union_tag_not_found"):
        tags = first["ctx"].get("expected_tags")
        wanted = f"one of the types {tags}" if tags else "a `type`"
        return ApiError(400, f"`{param}` must have {wanted}.", param)
    subject = f"`{param}`" if param else "The body"
    reason = first["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{subject}: {reason}.", param or None)


def _steps_in(given: Any, location: tuple[Any, ...]) -> list[int | str]:
    """Without the tags by which pydantic chose among the kinds of an object."""
    steps, is_tag_due = [], True
    for step in location:
        is_type = isinstance(given, dict) and given.get("type") == step
        if is_type and is_tag_due and step not in _TYPES_THAT_ARE_FIELDS:
            is_tag_due = False
        elif (isinstance(given, dict) and step in given) or (
            isinstance(given, list) and isinstance(step, int) and step < len(given)
        ):
            steps.append(step)
            given, is_tag_due = given[step], isinstance(step, int)
    return steps
