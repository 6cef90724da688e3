"""Downloads the pretrained models of an example and a notebook, so their tests need no network."""

from huggingface_hub import snapshot_download

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_MODEL = "timm/resnet18.a1_in1k"

if __name__ == "__main__":
    for name in (MODEL, IMAGE_MODEL):
        print(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
