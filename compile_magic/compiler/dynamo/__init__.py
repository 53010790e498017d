"""Dynamo's private APIs: frames, captured graphs and isolation from other compiles."""
