"""The papers' claims, each as runs that differ in one thing, over several seeds."""
