"""A real worker whose model's symlink is switched just after it has read the weights."""

import os
from pathlib import Path

from vllm.v1.worker.cpu_worker import CPUWorker


class SwitchingWorker(CPUWorker):
    def load_model(self, *arguments, **options):
        super().load_model(*arguments, **options)
        link = Path(self.model_config.model)
        link.unlink()
        link.symlink_to(os.environ["SWITCH_TO"])
