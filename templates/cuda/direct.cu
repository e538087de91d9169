{% import "cuda/macros.cu" as m %}
{% set width, lined = tiling.width, tiling.run * tiling.taps > 1 %}
{% set results, sources = ("SIZE", "WINDOWS") if op.transposed else ("WINDOWS", "SIZE") %}
{# Finds the `number`-th tap along an axis that can reach this `place`, and the `cell` of the source that it reads. #}
{% macro tap(Axis, axis, name, number, place, cell) %}
{% if op.transposed and axis.dilation == 1 and axis.stride > 1 %}
const int {{ name }} = {{ Axis }}::first_tap({{ place }}) + {{ number }} * {{ Axis }}::TAP_STEP;
if ({{ name }} >= {{ Axis }}::KERNEL) continue;
const int {{ cell }} = {{ Axis }}::window_of({{ place }}, {{ name }});
{% else %}
const int {{ name }} = {{ number }}, {{ cell }} = {{ Axis }}::{{ "window_of" if op.transposed else "cell_of" }}({{ place }}, {{ name }});
{% endif %}
{% endmacro %}
{% macro factors() %}
const Index tap = tap_row * Columns::KERNEL + tap_column;
{% if depthwise %}
const auto factors = load<WIDTH>(weights + tap * CHANNELS + channel);
{% elif op.transposed %}
const auto factors = load_transposed<DEEP, WIDTH>(
    weights + ((tap * OUTPUTS + channel % OUTPUTS) * GROUPS + group) * INPUTS + input, GROUPS * INPUTS);
{% else %}
const auto factors = load_patch<DEEP, WIDTH>(weights + (tap * INPUTS + input) * CHANNELS + channel, CHANNELS);
{% endif %}
{% endmacro %}
{% set tap_columns = "Columns::" ~ ("REACHING" if op.transposed else "KERNEL") %}
  constexpr Index PIXELS = {{ domain.pixels }};
  constexpr int CHANNELS = {{ domain.channels }};
  {{ m.axes(op.window) | indent(2) }}
{% if not depthwise %}
  {{ m.groups(op, op.source.shape, domain) }}
  constexpr int DEEP = {{ tiling.deep }};  // inputs in a step
{% endif %}
  constexpr int RUN = {{ tiling.run }}, RUNS = (Columns::{{ results }} + RUN - 1) / RUN, STEPS = {{ tiling.steps }};
{% if lined %}
  using Cells = {{ "TransposedLine" if op.transposed else "Line" }}<Columns, RUN, Columns::KERNEL>;
{% endif %}
{% if tiling.split > 1 %}
  constexpr int SPLIT = {{ tiling.split }};
  using Sharers = Seats<SPLIT, /*apart*/ {{ 1 if op.transposed else 32 // tiling.split }}>;
  const int seat = Sharers::seat(), share = Sharers::share();
{% endif %}
{% set seat = "seat" if tiling.split > 1 else "threadIdx.x" %}
  {{ m.seating(tiling.work, width, seat) | indent(2) }}
{% if epilogue.reductions %}
  {{ m.accumulators(epilogue.reductions, width) | trim | indent(2) }}
{% endif %}

#pragma unroll 1
  for (int turn = 0; turn < TURNS; turn++) {
    const Index run = (part * TURNS + turn) * ROWS + {{ seat }} / LANES, sample = run / (Rows::{{ results }} * RUNS);
    const int row = run / RUNS % Rows::{{ results }}, column = run % RUNS * RUN;
    const bool is_busy = is_seated && sample < {{ "samples" if domain.batched else 1 }};
{% if tiling.split == 1 %}
    if (!is_busy) break;
{% endif %}
{% if source.maps %}
    {{ m.on_load(source, width) | trim | indent(4) }}
{% endif %}
    Pack<WIDTH> sums[RUN] = {};
#pragma unroll {{ tiling.unrolled }}
{% set is_ragged = tiling.steps % tiling.split %}
{% if tiling.split == 1 %}
    for (int step = 0; step < STEPS; step++) {
{% else %}
    for (int first = 0; first < STEPS && is_busy; first += SPLIT) {
      const int step = {{ "smaller(first + share, STEPS - 1)" if is_ragged else "first + share" }};
{% endif %}
{% filter indent(6, first=true) %}
{% set taps = "step" if depthwise else "taps" %}
{% if not depthwise %}
const int taps = step / (INPUTS / DEEP), input = step % (INPUTS / DEEP) * DEEP, group = channel / OUTPUTS;
{% endif %}
{{ tap("Rows", op.window.rows, "tap_row", taps if lined else taps ~ " / " ~ tap_columns, "row", "y") -}}
{% if not lined %}
{{ tap("Columns", op.window.columns, "tap_column", taps ~ " % " ~ tap_columns, "column", "x") -}}
{% endif %}
const Index first_cell = (sample * Rows::{{ sources }} + y) * Columns::{{ sources }};
{% set pack = "Pack<WIDTH>" if depthwise else "Pack<DEEP>" %}
{% macro fetch_cell(name) %}
const bool is_inside = y >= 0 && x >= 0{{ " && x < Columns::" ~ sources if lined }}{{ " && first + share < STEPS" if is_ragged }};
{% if depthwise %}
{{ m.read_inside(name, source, "first_cell + x") }}
{%- else %}
if (is_inside) {{ name }} = load<DEEP>(source + ((first_cell + x) * GROUPS + group) * INPUTS + input);
{%- endif %}
{% endmacro %}
{% if lined %}
{{ pack }} line[Cells::COUNT] = {};
#pragma unroll
for (int slot = 0, x = Cells::first(column); slot < Cells::COUNT; slot++, x++) {
  {{ fetch_cell("line[slot]") | indent(2) }}
}
#pragma unroll
for (int tap_column = 0; tap_column < Columns::KERNEL; tap_column++) {
  {{ factors() | trim | indent(2) }}
#pragma unroll
  for (int i = 0; i < RUN; i++) {{ "if (Cells::reaches(i, tap_column)) " if op.transposed and op.window.columns.stride > 1
    }}add_products(sums[i], line[Cells::slot(i, tap_column)], factors);
}
{% else %}
{{ pack }} cell = {};
{{ fetch_cell("cell") }}
{{ factors() -}}
add_products(sums[0], cell, factors);
{% endif %}
{% endfilter %}
    }
#pragma unroll
    for (int i = 0; i < RUN; i++) {
{% if tiling.split > 1 %}
      const Pack<WIDTH> value = Sharers::sum(sums[i]);
      if (!is_busy || share > 0 || column + i >= Columns::{{ results }}) continue;
{% else %}
      const Pack<WIDTH> value = sums[i];
      if (column + i >= Columns::{{ results }}) continue;
{% endif %}
      const Index pixel = sample * PIXELS + row * Columns::{{ results }} + column + i, at = pixel * CHANNELS + channel;
      {{ m.finish(epilogue) | trim | indent(6) }}
    }
  }
  {{ m.lane_results(epilogue.reductions, "LANES", "part * CHANNELS + first_channel", "CHANNELS - first_channel",
                    ", ROWS, Sharers" if tiling.split > 1 else ", ROWS") | indent(2) }}
