import pytest

from tests.support.daemon import until
from tests.support.modules import Gated, save_model


@pytest.fixture
def serve_busy(serve, models, gate, x):
    """Serves `module` as "m" on one worker, which is busy until the gate opens.

    With None, the folder has its module already.
    """

    def start(module, config, *flags):
        save_model(models / "gated", Gated())
        if module is not None:
            save_model(models / "m", module)
        (models / "m/torchd.yaml").write_text(config)
        daemon = serve("--workers", "1", *flags)
        daemon.blocker = daemon.call("gated", {"x": x, "gate": gate.path})
        until(gate.entered)
        return daemon

    return start
