"""Readers for images with boxes, in the YOLO, COCO and VOC layouts."""
