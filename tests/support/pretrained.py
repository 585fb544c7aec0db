"""A released model from the Hugging Face hub, for the slow tests."""

from dinotrain.interop.hub import download


def released_model():
    return download("facebook/dinov2-small")
