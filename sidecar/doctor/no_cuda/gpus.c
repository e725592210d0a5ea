#include <unistd.h>

#include "sidecar/doctor/checks.h"

void check_gpus(const struct doctor_config *config)
{
    (void)config;
    bool has_gpu = access("/dev/nvidiactl", F_OK) == 0;
    doctor_note("GPU", has_gpu ? VERDICT_WARNING : VERDICT_SKIPPED,
                has_gpu ? "build it with CUDA_INCLUDE set to the folder of cuda.h" : NULL,
                "kvringd was built without cuda.h, so GPU memory is staged");
}
