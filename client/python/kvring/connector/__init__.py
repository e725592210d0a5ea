"""What the connectors of all engines share. Nothing here imports an engine.

- Identity: `weights`, `digest`, `factors`, `ranks`
- Several hosts, and other TP sizes: `hosts`, `heads`
- Settings: `settings`
- Load or compute: `costs`, `fit`, `lookups`, `search`, `clock`
- Statistics: `stats`

`digest`, `weights` and `ranks` need torch, and `fit` needs numpy, which every engine brings.
"""
