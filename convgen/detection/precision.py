"""COCO's mean average precision, from `faster-coco-eval`."""

from dataclasses import replace
from typing import Any

import numpy as np

from convgen.data.boxes import box_counts
from convgen.data.readers.errors import import_extra
from convgen.data.split import Split
from convgen.detection.decoding import find_boxes
from convgen.layers.boxes import CROWD, DIFFICULT, Detector
from convgen.runtime.engine import Array

MEASURES = ("map50", "map")
SCORING_CONF = 0.001  # the precision at each recall needs the unlikely boxes too
_MOST_SCORED = 100  # COCO's limit, for each class in an image
_IMAGES_AT_ONCE = 16
_ANY_AREA = 1e10


def require_evaluator() -> Any:
    return import_extra("faster_coco_eval", "boxes", "a detector's mAP")


class AveragePrecision:
    """Collects the boxes that a detector finds in a split's samples, and scores them."""

    def __init__(self, detector: Detector, split: Split, conf: float | None = None) -> None:
        self._detector, self._split = replace(detector, conf=SCORING_CONF if conf is None else conf), split
        self.found: dict[int, Array] = {}  # by the sample's number

    def add(self, numbers: Array, outputs: Array) -> None:
        frames = None if self._split.frames is None else self._split.frames[self._split.rows[numbers]]
        self.found |= zip(numbers.tolist(), find_boxes(self._detector, outputs, frames), strict=True)

    def by_class(self) -> Array:
        """Each class's average precision at an IoU of 0.5, and over IoUs from 0.5 to 0.95. NaN if it has no boxes."""
        counts = box_counts(self._split.targets, self._detector.classes, self._split.subset)
        results = np.full((len(counts), len(MEASURES)), np.nan)
        for label in np.flatnonzero(counts).tolist():
            precision = self._precision(label)
            results[label] = precision[0].mean(), precision.mean()
        return results

    def means(self) -> dict[str, float]:
        """Over the classes that have boxes."""
        by_class = self.by_class()
        present = by_class[~np.isnan(by_class[:, 0])]
        return {name: float(present[:, at].mean()) if len(present) else np.nan for at, name in enumerate(MEASURES)}

    def _precision(self, label: int) -> Array:
        """By IoU and recall. Boxes take a kilobyte each until they are matched, so a few images are matched at a time.

        The results are joined as in the evaluator's own `FasterCocoEvaluator`.
        """
        numbers, matches = sorted(self.found), []
        for start in range(0, len(numbers), _IMAGES_AT_ONCE):
            scoring = self._matched(label, numbers[start : start + _IMAGES_AT_ONCE])
            matches += scoring._evalImgs_cpp
        scoring._evalImgs_cpp, scoring._paramsEval.imgIds = matches, numbers
        scoring.accumulate()
        return np.asarray(scoring.eval["precision"])[:, :, 0, 0, 0]

    def _matched(self, label: int, images: list[int]) -> Any:
        coco, truths, results = require_evaluator(), list[dict[str, Any]](), list[dict[str, Any]]()

        def add(boxes: list[dict[str, Any]], image: int, edges: list[float], **fields: float) -> None:
            box = [edges[0], edges[1], edges[2] - edges[0], edges[3] - edges[1]]
            boxes.append({"id": len(boxes) + 1, "image_id": image, "category_id": 1, "bbox": box, "area": 1, **fields})

        for image in images:
            found, targets = self.found[image], self._split.targets[self._split.rows[image]]
            for _, *edges, flag in targets[targets[:, 0] == label].tolist():
                # A box outside the range of areas is ignored, but unlike a crowd it excuses only one match.
                add(truths, image, edges, iscrowd=int(flag == CROWD), area=2 * _ANY_AREA if flag == DIFFICULT else 1)
            own = found[found["label"] == label][:_MOST_SCORED]
            for edges, score in zip(own["edges"].tolist(), own["score"].tolist(), strict=True):
                add(results, image, edges, score=score)
        shared = {"images": [{"id": image} for image in images], "categories": [{"id": 1, "name": ""}]}
        sides = (coco.COCO({**shared, "annotations": each}) for each in (truths, results))
        scoring = coco.COCOeval_faster(*sides, "bbox", separate_eval=True)
        scoring.params.areaRng, scoring.params.areaRngLbl = [[0, _ANY_AREA]], ["all"]
        scoring.params.maxDets = [_MOST_SCORED]
        scoring.evaluate()
        return scoring
