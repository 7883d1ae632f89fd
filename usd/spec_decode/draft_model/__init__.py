"""Running a draft model, and mapping its tokens to the target's vocabulary."""
