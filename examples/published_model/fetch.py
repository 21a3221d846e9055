"""Usage: fetch.py NAME. Brings a model into Hugging Face's cache, and prints its folder there."""

import sys
from pathlib import Path

from huggingface_hub import errors, snapshot_download

# Never code or a pickle. A subfolder or a `consolidated` file holds the same weights in another form.
WANTED = ["*.json", "merges.txt", "chat_template.jinja", "*.safetensors"]
UNWANTED = ["*/*", "consolidated*"]


def fetch(name: str) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=WANTED, ignore_patterns=UNWANTED))
    except errors.GatedRepoError:
        sys.exit(
            f"dev: '{name}' is gated. Accept its terms on Hugging Face, and put an access token in HF_TOKEN"
        )
    except errors.RepositoryNotFoundError:
        sys.exit(
            f"dev: there is no folder '{name}', and Hugging Face shows no model of that name. "
            "A private one needs an access token in HF_TOKEN"
        )
    except KeyboardInterrupt:
        sys.exit(130)
    # The client passes on the errors of its HTTP library and of the disk.
    except Exception as error:
        sys.exit(f"dev: there is no folder '{name}', and fetching it from Hugging Face failed: {error}")


def main() -> None:
    name = sys.argv[1]
    folder = fetch(name)
    if not any(folder.glob("*.safetensors")):
        sys.exit(
            f"dev: '{name}' has no weights in safetensors files. A pickle (.bin, .pt) or a GGUF file is not "
            "read: load the model in transformers, call save_pretrained, and name that folder"
        )
    print(folder)


if __name__ == "__main__":
    main()
