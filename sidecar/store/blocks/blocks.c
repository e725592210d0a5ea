#include "sidecar/store/blocks/blocks.h"

bool blocks_init(struct blocks *blocks, struct table_memory table, uint32_t page_count,
                 uint32_t zone_count, struct key seed)
{
    *blocks = (struct blocks){.page_count = page_count, .share_count = 1};
    blocks->shares[COMMON_SHARE].page_limit = page_count;
    if (!table_init(&blocks->table, table, page_count))
        return false;
    blocks->pages = pages_create(page_count, zone_count);
    return blocks->pages &&
           index_init(&blocks->index, &blocks->table, seed, blocks_slot_count(blocks));
}

void blocks_add_tenants(struct blocks *blocks, const struct tenant_config *tenants, uint32_t count)
{
    struct share *common = &blocks->shares[COMMON_SHARE];
    for (const struct tenant_config *at = tenants; at < tenants + count; at++) {
        struct share *share = common;
        if (at->quota_pages) {
            share = &blocks->shares[blocks->share_count];
            *share = (struct share){.number = blocks->share_count++, .page_limit = at->quota_pages};
            common->page_limit -= at->quota_pages;
        }
        blocks->tenants[blocks->tenant_count++] = (struct tenant){at->name, share, at->ttl_ms};
    }
}

void blocks_destroy(struct blocks *blocks)
{
    for (uint32_t i = 0; i < blocks->spaces_end; i++) {
        if (blocks->spaces[i])
            space_free(blocks, blocks->spaces[i]);
    }
    index_free(&blocks->index);
    pages_destroy(blocks->pages);
}
