"""ONNX Runtime on requests of one shape."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import torch
from commands import obey
from fixed_shapes import FixedShapes
from onnxruntime import quantization


class OnnxRuntime(FixedShapes):
    def forms(self, precision):
        self._names = [f"input{i}" for i in range(len(self.requests[0]))]
        attends = Path("model.pt2").exists()
        exports = {"from TorchScript": self._from_script}
        if attends:
            exports["from torch.export"] = self._from_program
        if precision == "int8":
            return {"dynamic" if attends else "calibrated": partial(self._quantized, attends)}
        # That fusion makes some transformers a tenth slower.
        return {
            name + suffix: lambda export=export, disabled=disabled: (export(), disabled)
            for name, export in exports.items()
            for suffix, disabled in {"": [], ", unfused norms": ["SkipLayerNormFusion"]}.items()
            if attends or not disabled
        }

    def compile(self, form, loops, threads):
        file, disabled = form
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(file, options, disabled_optimizers=disabled)
        return [lambda request: session.run(None, self._feed(request))[0]] * loops

    def _feed(self, request):
        return dict(zip(self._names, request, strict=True))

    def _from_script(self, file="script.onnx"):
        if not Path(file).exists():
            example = tuple(self.tensors[0])
            torch.onnx.export(self.script, example, file, input_names=self._names, dynamo=False)
        return file

    def _from_program(self, file="program.onnx"):
        if not Path(file).exists():
            program = torch.export.load("model.pt2")
            # The first operator set with a fused Attention.
            torch.onnx.export(program, f=file, input_names=self._names, opset_version=23)
        return file

    def _quantized(self, is_dynamic):
        """In the way that its manual advises for transformers, or else for convnets."""
        quantization.quant_pre_process(self._from_script(), "f32.onnx", skip_symbolic_shape=True)
        options = {"model_input": "f32.onnx", "model_output": "int8.onnx", "per_channel": True}
        if is_dynamic:
            quantization.quantize_dynamic(op_types_to_quantize=["MatMul"], **options)
        else:
            feeds = map(self._feed, self.requests[:64])
            quantization.quantize_static(
                calibration_data_reader=SimpleNamespace(get_next=lambda: next(feeds, None)),
                activation_type=quantization.QuantType.QUInt8,
                **options,
            )
        return "int8.onnx", []


if __name__ == "__main__":
    obey(OnnxRuntime())
