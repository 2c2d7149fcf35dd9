from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}


@pytest.fixture(scope="session", params=MODELS)
def model(request):
    """A real model's directory in the Hugging Face cache, which is made of links."""
    wanted = ["*.json", "merges.txt", "model.safetensors"]
    return Path(
        snapshot_download(MODELS[request.param], allow_patterns=wanted, ignore_patterns="*/*")
    )
