"""Distillation: groups of ranks for several students, their shared teacher, and heads for a released teacher."""
