"""How a caller names a LoRA adapter."""

import os
from dataclasses import dataclass, field
from numbers import Integral

from tokenloom.core.errors import InvalidRequestError


@dataclass(frozen=True)
class LoRARequest:
    """An adapter that PEFT saved, in a folder or on Hugging Face. It is read when it is first used."""

    lora_name: str
    lora_int_id: int  # another number under the same name reads the files again
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = field(default=False, kw_only=True)  # read the files again whenever they have changed

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str) or not self.lora_name:
            raise InvalidRequestError("lora_name must be a text that is not empty.", "lora_name")
        if not isinstance(self.lora_int_id, Integral):
            raise InvalidRequestError("lora_int_id must be a whole number.", "lora_int_id")
        if not isinstance(self.lora_path, str | os.PathLike) or not os.fspath(self.lora_path):
            raise InvalidRequestError("lora_path must name a folder, or an adapter on Hugging Face.", "lora_path")

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)
