"""The stage after any detector, which turns its boxes into polygons, masks or rotated boxes."""
