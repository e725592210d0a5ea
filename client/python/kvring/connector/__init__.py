"""What the connectors of all engines share. Nothing here imports an engine.

- Identity: `weights`, `digest`, `factors`, `ranks`
- Several hosts, and other TP sizes: `hosts`, `heads`
- Settings: `settings`; a request's erase tag and time to live: `retention`
- Routers: `announcer`, `descriptions`, `router_view`, `subscribers`
- Load or compute: `costs`, `fit`, `lookups`, `search`, `clock`
- Statistics: `stats`

`digest`, `weights` and `ranks` need torch, and `fit` needs numpy, which every engine brings.
"""
