"""The files of other libraries: transformers, timm, the Hugging Face hub and the official trainers.

The two commands in `export/` and `official/` build on `dinotrain.weights`. Everything else here lies below that
package and does not import it.
"""
