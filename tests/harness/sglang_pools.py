"""SGLang's real memory pools in each KV shape, small and on the CPU."""

from dataclasses import dataclass, field

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache import memory_pool as real
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

WINDOW = 40
HERE = {"device": "cpu", "enable_memory_saver": False}
HEADS = {"head_num": 2, "head_dim": 32}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


@dataclass
class Pools:
    kv: object
    page: int
    requests: object = None
    allocator: object = None
    params: dict = field(default_factory=dict)  # more of CacheInitParams

    def __post_init__(self):
        self.requests = self.requests or real.ReqToTokenPool(16, 4096, "cpu", False)
        self.allocator = self.allocator or PagedTokenToKVPoolAllocator(
            self.kv.size, self.page, self.kv.dtype, "cpu", self.kv, need_sort=False
        )


def mha_pool(size, page=16, dtype=torch.bfloat16, kind=real.MHATokenToKVPool, **options):
    return kind(size, page, dtype, **HEADS | HERE | {"layer_num": 2} | options)


def mla_pool(size, page=16, kind=real.MLATokenToKVPool):
    return kind(size, page, torch.bfloat16, layer_num=2, **LATENT, **HERE)


def mha(size, page=16, **options):
    return Pools(mha_pool(size, page, **options), page)


def mla(size, **options):
    return Pools(mla_pool(size, **options), 16)


def sparse(size, **options):
    pool = real.DSATokenToKVPool(
        size,
        64,
        dtype=torch.bfloat16,
        layer_num=3,
        index_head_dim=128,
        kv_cache_dim=576,
        skip_topk_layers=[False, True, False],
        **LATENT | HERE | options,
    )
    return Pools(pool, 64)


def sliding(size):
    pool = SWAKVPool(
        size,
        size,
        16,
        torch.bfloat16,
        swa_attention_layer_ids=[0, 2],
        full_attention_layer_ids=[1],
        **HEADS | HERE,
    )
    allocator = SWATokenToKVPoolAllocator(size, size, 16, pool.dtype, "cpu", pool, need_sort=False)
    return Pools(pool, 16, allocator=allocator, params={"sliding_window_size": WINDOW})


def mamba(size, **options):
    shape = Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=64,
        n_groups=1,
        num_heads=2,
        head_dim=32,
        state_size=16,
        conv_kernel=4,
    )
    requests = real.HybridReqToTokenPool(
        size=16,
        mamba_size=64,
        mamba_spec_state_size=16,
        row_width=4096,
        cache_params=Mamba2CacheParams(shape=shape, layers=[0, 2]),
        mamba_layer_ids=[0, 2],
        enable_mamba_extra_buffer=True,
        **HERE,
    )
    pool = real.HybridLinearKVPool(
        size,
        torch.bfloat16,
        16,
        full_attention_layer_ids=[1],
        mamba_pool=requests.mamba_pool,
        **HEADS | HERE | options,
    )
    made = Pools(pool, 16, requests, params={"enable_mamba_extra_buffer": True})
    made.allocator.state = requests.state
    return made


def drafted(pools, **drafters):
    pools.params |= {"is_eagle": True} | {name: (pool,) for name, pool in drafters.items()}
    return pools


SHAPES = {
    "mha": mha,
    "heads first": lambda size: mha(size, kv_cache_layout="hnd"),
    "narrow values": lambda size: mha(size, v_head_dim=16),
    "fp8": lambda size: mha(size, dtype=torch.float8_e4m3fn),
    "mla": mla,
    "sparse": sparse,
    "sliding": sliding,
    "mamba": mamba,
    "mamba with mla": lambda size: mamba(size, use_mla=True, **LATENT),
    "eagle": lambda size: drafted(mha(size), sidecar_draft_device_pools=mha_pool(size, head_num=1)),
    "mtp": lambda size: drafted(mla(size), mtp_draft_device_pools=mla_pool(size)),
}
