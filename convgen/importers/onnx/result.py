"""An imported model, as `convgen import` writes and describes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.graph.named import SOLE
from convgen.graph.network import Array
from convgen.importers.onnx.input_scaling import InputScaling, Metadata, composed, is_image, stated_scaling
from convgen.language import Definition
from convgen.language.settings import main_shape
from convgen.layers.arguments import format_shapes
from convgen.quantization.rounding import Rounding
from convgen.report.summary import is_weight
from convgen.runs.run_folder import MODEL, WEIGHTS
from convgen.runs.weights import Provenance, write_weights
from convgen.util.files import write_atomically


@dataclass(frozen=True)
class Imported:
    definition: Definition
    tensors: dict[str, Array]
    schema: Schema
    input_is_channels_last: bool  # in the ONNX graph; the model's channels always come first
    output_is_channels_last: bool
    is_bgr: bool = False  # the graph's input; the model's is RGB
    is_scaling_known: bool = False  # if not, image files are refused until training has learnt a scaling
    rounding: Rounding | None = None  # of an int8 model
    remark: str = ""

    @property
    def scaling(self) -> InputScaling:
        """That of the first of `main_inputs`."""
        return self.scaling_of(self.main_inputs[0])

    def scaling_of(self, name: str) -> InputScaling:
        return InputScaling(*(self.tensors[each.name].astype(float) for each in self.definition.inputs[name].variables))

    @property
    def main_inputs(self) -> list[str]:
        """The images, or whatever has the most axes. The options on scaling are for these."""
        shapes = self.definition.input_shapes
        return [name for name, shape in shapes.items() if len(shape) == len(main_shape(shapes.values()))]

    def with_scaling(self, metadata: Metadata, normalize: str | None, white: float | None) -> "Imported":
        """Unless the user or the metadata states a scaling, the model takes the arrays that the graph takes."""
        scaled = {name: self._with_scaling_of(name, metadata, normalize, white) for name in self.main_inputs}
        own = {
            v.name: each.tensors[v.name]
            for name, each in scaled.items()
            for v in self.definition.inputs[name].variables
        }
        return replace(scaled[self.main_inputs[0]], tensors=self.tensors | own)

    def _with_scaling_of(self, name: str, metadata: Metadata, normalize: str | None, white: float | None) -> "Imported":
        scaling = own = self.scaling_of(name)
        definition = self.definition.of(name)
        shape = definition.input_shape
        if normalize is not None:
            outer, white = stated_scaling(normalize, definition, white, is_bgr=self.is_bgr)
            scaling = composed(outer, own, shape, white or 255)
        elif metadata.scaling and own.white != 255:
            white = white or 255
            scaling = InputScaling.of(metadata.scaling, shape[0]).times(white / 255).then(own)
        is_complete = metadata.is_from_convgen and (self.schema.kind is not None or not own.is_identity)
        if not white and not self.schema.image.white and not is_complete:
            white = scaling.white or (
                255 if normalize is not None and is_image(shape) and scaling.is_identity else None
            )
        schema = replace(self.schema, image=replace(self.schema.image, white=white)) if white else self.schema
        is_known = bool(is_complete or schema.image.white or normalize is not None)
        tensors = self.tensors | scaling.tensors(definition.input.name, self.tensors[definition.input_std.name].dtype)
        return replace(self, tensors=tensors, schema=schema, is_scaling_known=is_known)

    def write(self, folder: Path) -> None:
        definition = self.definition
        settings = {"normalize": "none"} if all(self.scaling_of(name).is_identity for name in definition.inputs) else {}
        settings = settings if self.is_scaling_known else {"normalize": "auto"}
        provenance = Provenance(definition.name, definition.text, {}, settings, self.schema)
        write_weights(
            folder / WEIGHTS, self.rounding.packed(self.tensors) if self.rounding else self.tensors, provenance
        )
        write_atomically(folder / MODEL, definition.text.encode())

    def with_classes_from(self, path: Path) -> "Imported":
        from convgen.data.readers.tabular.formats import opened

        with opened(path) as lines:
            names = tuple(filter(None, map(str.strip, lines)))
        outputs = self.definition.output_shape[0]
        if not names_fit(names, self.definition):
            raise Error(f"{path} has {len(names)} class names, but the model has {outputs} outputs")
        return replace(self, schema=replace(self.schema, class_names=names))

    def description(self, folder: Path) -> Iterator[str]:
        definition, scaling, white = self.definition, self.scaling, self.schema.image.white
        shapes = " to ".join(map(format_shapes, (definition.input_shapes, definition.output_shapes)))
        shape = definition.input_shapes[self.main_inputs[0]]
        weights = sum(values.size for name, values in self.tensors.items() if is_weight(name))
        kind = "int8 weights" if self.rounding else "weights"
        yield f"Wrote {folder}: {len(definition.layers)} layers with {weights:,} {kind}, from {shapes}"
        yield from filter(None, [self.remark])
        for end, is_last in (("input", self.input_is_channels_last), ("output", self.output_is_channels_last)):
            if is_last:
                yield f"The file's {end} has its channels last. In arrays for convgen they come first"
        if is_image(shape) and white:
            pixels = f"{'RGB' if shape[0] == 3 else 'grey'} pixels from 0 to {white:g}"
            yield f"It takes {pixels}" + f", and scales them by {scaling}" * (not scaling.is_identity)
        elif is_image(shape) and not self.is_scaling_known:
            yield "The file does not say how pixels were scaled. To predict from image files, import it with"
            yield '--normalize imagenet, --normalize "std=255" (for 0 to 1) or --normalize none (for 0 to 255)'


def names_fit(names: Sequence[str], definition: Definition) -> bool:
    outputs = definition.output_shape[0] if SOLE in definition.outputs else None
    return len(names) == outputs or (outputs, len(names)) == (1, 2)
