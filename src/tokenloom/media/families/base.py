"""What the families' image processors have in common."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import msgspec
from msgspec import Meta

Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Mean = Annotated[float, Meta(ge=-255, le=255)]
Means = Annotated[list[Mean], Meta(min_length=3, max_length=3)]
Deviation = Annotated[float, Meta(ge=1e-6)]
Deviations = Annotated[list[Deviation], Meta(min_length=3, max_length=3)]

_PIXEL_SETTINGS = ("resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_VIDEO_SETTINGS = ("fps", "do_sample_frames", "num_frames", "videos_kwargs")  # Qwen's examples send them with pictures
_LONGEST_STRETCHED_SIDE = 2**13


class Run(NamedTuple):
    """Consecutive image tokens."""

    tokens: int


class Outline(NamedTuple):
    """What takes the place of a picture's placeholder: token ids, texts, and runs of image tokens."""

    parts: Sequence[int | str | Run]
    columns: int = 0  # of a grid of tokens
    before: str = ""  # text around the parts, which is tokenised together with the prompt's own
    after: str = ""

    @property
    def embeddings(self) -> int:
        return sum(part.tokens for part in self.parts if isinstance(part, Run))


class Edge(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: Positive


class ProcessorSettings(msgspec.Struct, frozen=True, kw_only=True):
    """An image processor's settings, under transformers' names. None leaves one to transformers' default."""

    processor_class: ClassVar[str]
    adjustable: ClassVar[tuple[str, ...]]  # by mm_processor_kwargs, beside the settings of this class
    fixed: ClassVar[tuple[str, ...]] = ()  # the processor's other settings: the tower was trained with them
    of_config: ClassVar[Mapping[str, tuple[str, ...]]]  # settings from config.json, each with its names there
    around_token: ClassVar[tuple[str, str]] = ("", "")  # what a chat template writes beside the placeholder
    usual_max_tokens: ClassVar[int] = 4096  # a request may raise a picture's size this far, whatever the default is

    image_token_id: int
    resample: Annotated[int, Meta(ge=0, le=5)] | None = None
    do_rescale: bool | None = None
    rescale_factor: Annotated[float, Meta(gt=0, le=1)] | None = None
    do_normalize: bool | None = None
    image_mean: Means | Mean | None = None
    image_std: Deviations | Deviation | None = None

    @classmethod
    def respelled(cls, settings: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
        """`settings` under this class's names, to be laid over `earlier`."""
        return dict(settings)

    def adjusted(self, kwargs: Mapping[str, Any]) -> Self:
        """With mm_processor_kwargs. Raises ValueError, with a clause that says what is wrong."""
        nested = kwargs.get("images_kwargs") or {}
        if not isinstance(nested, Mapping):
            raise ValueError("images_kwargs must be an object")
        given = {name: value for name, value in {**kwargs, **nested}.items() if value is not None}
        for name in ("images_kwargs", *_VIDEO_SETTINGS):
            given.pop(name, None)
        own, known = msgspec.to_builtins(self), (*self.adjustable, *_PIXEL_SETTINGS)
        given = self.respelled(given, own)
        for name, value in given.items():
            if name not in known and (name not in own or own[name] != value):
                raise ValueError(f"{name!r:.60} cannot be set for this model; these can: {', '.join(known)}")
        return msgspec.convert(own | given, type(self))

    def changes_from(self, other: Self) -> dict[str, Any]:
        """What `other.adjusted` needs to give these. Unlike a caller's own values, they can be sent to a rank."""
        theirs = msgspec.to_builtins(other)
        return {name: value for name, value in msgspec.to_builtins(self).items() if value != theirs[name]}

    @property
    def placeholder_id(self) -> int:
        """The token that a prompt has once for each picture."""
        return self.image_token_id

    @property
    def processor_kwargs(self) -> dict[str, Any]:
        """What transformers' image processor is made with."""
        own = msgspec.to_builtins(self)
        names = (*self.adjustable, *self.fixed, *_PIXEL_SETTINGS)
        return {name: own[name] for name in names if own.get(name) is not None}

    @property
    def max_tokens(self) -> int:
        """The most embeddings of a picture."""
        raise NotImplementedError

    def outline(self, width: int, height: int) -> Outline:
        """Of a size that `accepted_size` gave. Raises ValueError, with a clause, where it cannot be processed."""
        raise NotImplementedError

    def accepted_size(self, width: int, height: int) -> tuple[int, int]:
        """The size itself, or the one that a picture is first stretched to, where it is too thin for the processor."""
        return width, height


def stretched(width: int, height: int, max_ratio: int) -> tuple[int, int]:
    """The size, with the shorter side widened until the longer is at most `max_ratio` times as long."""
    if max(width, height) <= max_ratio * min(width, height):
        return width, height
    longer = min(max(width, height), _LONGEST_STRETCHED_SIDE)
    shorter = -(-longer // max_ratio)
    return (longer, shorter) if width > height else (shorter, longer)
