apiVersion: v2
name: kvring
description: A KV-cache sidecar for LLM serving, on each GPU node
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [kv-cache, llm, vllm, sglang]
