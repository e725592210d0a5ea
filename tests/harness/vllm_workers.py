"""vLLM's real worker, with one more thing done just after it has read the weights."""

import os
from pathlib import Path

from vllm.model_executor.model_loader import utils
from vllm.v1.worker.cpu_worker import CPUWorker


class SwitchingWorker(CPUWorker):
    def load_model(self, *arguments, **options):
        super().load_model(*arguments, **options)
        link = Path(self.model_config.model)
        link.unlink()
        link.symlink_to(os.environ["SWITCH_TO"])


class RepackingWorker(CPUWorker):
    """vLLM's tensorizer loader leaves this step out, and its CPU kernels cannot run without."""

    def load_model(self, *arguments, **options):
        super().load_model(*arguments, **options)
        utils.process_weights_after_loading(self.get_model(), self.model_config, self.device)
