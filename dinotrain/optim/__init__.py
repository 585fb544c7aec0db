"""Everything that turns gradients into new weights: schedules, parameter groups, clipping, updates and the EMA."""
