"""Hugging Face's libraries, which import with no torch or a broken one, and fail at the first model."""

LAZY_NAMES = {
    "transformers": (
        "PreTrainedModel.from_pretrained",
        "BertModel.from_pretrained",
        "AutoTokenizer",
        "pipeline",
    ),
    "diffusers": ("DiffusionPipeline.from_pretrained", "UNet2DConditionModel", "AutoencoderKL"),
}
"""What must load beside torch. Each library has too many lazy names to try them all."""
