"""Data sets with one annotation file per image: YOLO and Pascal VOC."""
