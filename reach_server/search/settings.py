"""`server.search`: where the embedding model comes from."""

from importlib.util import find_spec
from typing import Self

from pydantic import model_validator

from reach_server.model.settings import Settings, Text

_EXTRA = ("huggingface_hub", "numpy", "onnxruntime", "tokenizers")


class SearchSettings(Settings):
    model: Text = ""
    folder: Text = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.model) == bool(self.folder):
            raise ValueError("give one of `model`, a name on the Hugging Face hub, and `folder`")
        if not all(map(find_spec, _EXTRA)):
            raise ValueError("an embedding model needs an extra: pip install 'reach-gateway[embeddings]'")
        return self
