// Turns a detector's output into boxes: decoding, and non-maximum suppression within each class.
// The includer defines Box, Output, and OUTPUT(output, channel, point), which reads one value as a float.

typedef struct {
  int classes, rows, columns;  // of the output, whose pixels are the points that propose boxes
  float stride_x, stride_y, usual_width, usual_height;
  float offset_step, size_step, largest_growth;
} Detector;

static void swap(Box *a, Box *b) {
  const Box first = *a;
  *a = *b, *b = first;
}

// Of equal scores, the earlier point comes first. A candidate has its point's number in `left`.
static int ranks_below(const Box *a, const Box *b) {
  if (a->score != b->score) return a->score < b->score;
  return a->left != b->left ? a->left > b->left : a->label > b->label;
}

// Restores a heap that has the lowest candidate on top, from `at` downwards.
static void sift_down(Box *heap, int count, int at) {
  for (int child; (child = 2 * at + 1) < count; at = child) {
    child += child + 1 < count && ranks_below(&heap[child + 1], &heap[child]);
    if (!ranks_below(&heap[child], &heap[at])) return;
    swap(&heap[child], &heap[at]);
  }
}

static void make_heap(Box *heap, int count) {
  for (int at = count / 2; at-- > 0;) sift_down(heap, count, at);
}

// The best `room` pairs of a point and a class that score above `conf`, the best first. Scores are still logits.
static int best_candidates(const Detector *detector, const Output *output, float conf, Box *boxes, int room) {
  const float least = logf(conf / (1 - conf));
  int count = 0;
  for (int label = 0; label < detector->classes; label++)
    for (int point = 0; point < detector->rows * detector->columns; point++) {
      const Box candidate = {(float)point, 0, 0, 0, OUTPUT(output, 4 + label, point), label};
      if (!(candidate.score > least)) continue;
      if (count < room) {
        boxes[count++] = candidate;
        if (count == room) make_heap(boxes, count);
      } else if (room > 0 && ranks_below(&boxes[0], &candidate)) {
        boxes[0] = candidate;
        sift_down(boxes, count, 0);
      }
    }
  make_heap(boxes, count);
  for (int last = count - 1; last > 0; last--) {
    swap(&boxes[0], &boxes[last]);
    sift_down(boxes, last, 0);
  }
  return count;
}

static float lesser(float a, float b) { return a < b ? a : b; }
static float greater(float a, float b) { return a > b ? a : b; }

static Box decoded(const Detector *detector, const Output *output, Box candidate) {
  const int point = (int)candidate.left, row = point / detector->columns, column = point % detector->columns;
  const float step = detector->size_step, most = detector->largest_growth;
  const float width = expf(lesser(OUTPUT(output, 2, point) * step, most)) * detector->usual_width;
  const float height = expf(lesser(OUTPUT(output, 3, point) * step, most)) * detector->usual_height;
  const float x = ((float)column + 0.5f) * detector->stride_x, y = ((float)row + 0.5f) * detector->stride_y;
  const float left = x + (OUTPUT(output, 0, point) * detector->offset_step - 0.5f) * width;
  const float top = y + (OUTPUT(output, 1, point) * detector->offset_step - 0.5f) * height;
  const Box box = {left, top, left + width, top + height, 1 / (1 + expf(-candidate.score)), candidate.label};
  return box;
}

// Whether the boxes have the same class, and an intersection over union above `iou`.
static int suppresses(const Box *a, const Box *b, float iou) {
  const float width = greater(lesser(a->right, b->right) - greater(a->left, b->left), 0);
  const float height = greater(lesser(a->bottom, b->bottom) - greater(a->top, b->top), 0);
  const float areas = (a->right - a->left) * (a->bottom - a->top) + (b->right - b->left) * (b->bottom - b->top);
  return (a->label == b->label) & (width * height > iou * (areas - width * height));
}

// Leaves at most `most` boxes at the start of `boxes`, the best first, and returns their number.
static int detect(const Detector *detector, const Output *output, float conf, float iou, Box *boxes, int room,
                  int most) {
  const int candidates = best_candidates(detector, output, conf, boxes, room);
  int kept = 0;
  for (int next = 0; next < candidates && kept < most; next++) {
    const Box box = decoded(detector, output, boxes[next]);
    int better = 0;
    while (better < kept && !suppresses(&boxes[better], &box, iou)) better++;
    if (better == kept) boxes[kept++] = box;
  }
  return kept;
}
