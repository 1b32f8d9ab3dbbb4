"""vLLM's flags that brim does not act on: accepted if they cannot matter, otherwise refused.

A word is a flag and its short forms, joined by `|`. It ends in `=` if it takes a value, and in
`=...` if it takes several. After `=` come the values that ask for nothing more than brim does.
"""

from collections.abc import Iterator
from dataclasses import dataclass

_NO_EFFECT = """
    compilation-config|-cc= optimization-level|-O= cudagraph-capture-sizes=...
    max-cudagraph-capture-size= cuda-graph-sizes=... max-seq-len-to-capture= performance-mode=
    attention-backend= attention-config|-ac= moe-backend= linear-backend= kernel-config=
    model-impl= disable-cascade-attn enable-flashinfer-autotune
    enable-chunked-prefill async-scheduling long-prefill-token-threshold= stream-interval=
    max-num-partial-prefills= max-long-partial-prefills= num-scheduler-steps= preemption-mode=
    swap-space= prefix-caching-hash-algo= disable-hybrid-kv-cache-manager
    disable-custom-all-reduce all2all-backend= enable-eplb
    eplb-config= enable-dbo api-server-count|-asc= disable-frontend-multiprocessing
    max-parallel-loading-workers= safetensors-load-strategy= use-tqdm-on-load
    mm-processor-cache-gb= mm-processor-cache-type= mm-encoder-tp-mode= skip-mm-profiling
    disable-mm-preprocessor-cache guided-decoding-backend= max-cpu-loras=
    trust-remote-code code-revision= disable-log-requests max-log-len= uvicorn-log-level=
    disable-uvicorn-access-log disable-access-log-for-endpoints= enable-server-load-tracking
"""

_LACKING = {
    "brim runs no code but its own": """
        middleware= logits-processors=... tool-parser-plugin= reasoning-parser-plugin=
        worker-cls=auto worker-extension-cls= scheduler-cls=""",
    "brim takes no template from a client": "trust-request-chat-template",
    "brim needs a tokenizer.json and a config.json": """
        tokenizer-mode=auto,hf,slow config-format=auto,hf""",
    "brim keeps a model's sliding window; edit it with --hf-overrides": "disable-sliding-window",
    "brim reports the log-probabilities of unedited logits": "logprobs-mode=raw_logprobs",
    "brim keeps the weights and the cache on the device": "cpu-offload-gb=0 enable-sleep-mode",
    "brim takes no embeddings in place of a prompt": "enable-prompt-embeds enable-mm-embeds",
    "brim publishes no cache events": "kv-events-config=",
    "brim sends no traces": "otlp-traces-endpoint=",
    "brim keeps a sequence's cache together": """
        decode-context-parallel-size|-dcp=1 prefill-context-parallel-size|-pcp=1""",
    "brim reaches other machines through Ray; pass --distributed-executor-backend ray": """
        headless nnodes|-n=1 node-rank|-r=0 master-addr=127.0.0.1 master-port=29501""",
}


@dataclass(frozen=True)
class Foreign:
    name: str
    also: tuple[str, ...]
    switch: bool
    several: bool
    harmless: tuple[str, ...]
    lack: str | None  # why other values are refused; None if any value is accepted

    def accepts(self, value: object) -> bool:
        if self.lack is None or value is False or str(value) in ("None", "", "{}", "[]"):
            return True
        return str(value).removesuffix(".0") in self.harmless


def _read(words: str, lack: str | None) -> Iterator[Foreign]:
    for word in words.split():
        spellings, equals, values = word.partition("=")
        name, *also = spellings.split("|")
        harmless = tuple(values.split(",")) if values not in ("", "...") else ()
        yield Foreign(
            name.replace("-", "_"), tuple(also), not equals, values == "...", harmless, lack
        )


FOREIGN = {
    each.name: each
    for lack, words in ((None, _NO_EFFECT), *_LACKING.items())
    for each in _read(words, lack)
}
