"""MLServer's custom runtime."""

from mlserver import MLModel
from mlserver.types import InferenceResponse, ResponseOutput
from runner import Runner


class Runtime(MLModel):
    async def load(self):
        self._runner = Runner(self.settings.parameters.uri)
        return True

    async def predict(self, payload):
        answers = self._runner.run_packed(payload.inputs[0].data)
        output = ResponseOutput(
            name="outputs", datatype="BYTES", shape=[len(answers)], data=answers
        )
        return InferenceResponse(model_name=self.name, outputs=[output])
