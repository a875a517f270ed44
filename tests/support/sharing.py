"""A daemon that several tests use in turn. Starting one costs more than most tests do."""

import shutil

from tests.support.daemon import Daemon, until
from tests.support.wire import admin_pb


class SharedDaemon(Daemon):
    """A deleted model's events and version numbers remain, so each test needs new names."""

    def __init__(self, folder, poll, *flags):
        self.models, self.polls, self.log_start = folder / "models", poll != "0", 0
        self.models.mkdir()
        super().__init__(
            self.models, "--state-dir", folder / "state", "--poll-interval", poll, *flags
        )

    def log(self):
        """Only the present test's part."""
        return super().log()[self.log_start :]

    def take(self, folder, ready):
        """Moves a model folder here. A link stays in its place, for the test's later edits."""
        folder.symlink_to(folder.rename(self.models / folder.name))
        if not self.polls:
            self.admin.LoadModel(admin_pb.LoadModelRequest(model=folder.name))
        if ready:
            self.wait_for_log(rf"model '{folder.name}': .*serving version")
        until(lambda: (info := self.info(folder.name)) and (info.current_version or not ready))

    def clear(self):
        for folder in list(self.models.iterdir()):
            self.admin.DeleteModel(admin_pb.DeleteModelRequest(model=folder.name), timeout=60)
            shutil.rmtree(folder)
        self.log_start += len(self.log())
