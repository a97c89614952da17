"""Batch, Instance and Group Norm, and the passes around a pooling rule, as steps that a schedule chains."""
