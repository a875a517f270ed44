"""OpenVINO on requests of one shape."""

import sys

from commands import obey
from fixed_shapes import FixedShapes

# OpenVINO and NNCF report usage through this package, and use a stub if they cannot import it.
sys.modules["openvino_telemetry"] = None

import nncf  # noqa: E402
import openvino  # noqa: E402


class OpenVino(FixedShapes):
    def forms(self, precision):
        # Left to itself, it would use BF16 wherever the CPU has it.
        self._hint = "bf16" if precision == "bf16" else "f32"
        example = tuple(self.tensors[0])

        def convert():
            shapes = [list(tensor.shape) for tensor in example]
            return openvino.convert_model(self.script, example_input=example, input=shapes)

        def quantize(**options):
            requests = nncf.Dataset(self.requests[:64], tuple)
            return nncf.quantize(convert(), requests, **options)

        if precision != "int8":
            return {"from TorchScript": convert}
        if "attention" in str(self.script.inlined_graph):
            return {"SmoothQuant": lambda: quantize(model_type=nncf.ModelType.TRANSFORMER)}
        return {"calibrated": quantize}

    def compile(self, form, loops, threads):
        config = {
            "INFERENCE_PRECISION_HINT": self._hint,
            "NUM_STREAMS": loops,
            "INFERENCE_NUM_THREADS": loops * threads,
        }
        model = openvino.Core().compile_model(form, "CPU", config)

        def caller(infer):
            return lambda request: infer(request, share_inputs=True, share_outputs=True)[0]

        return [caller(model.create_infer_request().infer) for _ in range(loops)]


if __name__ == "__main__":
    obey(OpenVino())
