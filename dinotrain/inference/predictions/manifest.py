"""Names the manifest of a folder of predictions. Reports read it too, so this module does not import PyTorch."""

PREDICTIONS_FORMAT = 1
PREDICTIONS_MANIFEST = "predictions.json"
