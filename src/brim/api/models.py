"""GET /v1/models, with the fields of OpenAI's cards, Anthropic's and vLLM's."""

from datetime import UTC, datetime

from brim.api.routes import Call, Get, Json, Route, Site

_GRANTED = "allow_sampling", "allow_logprobs", "allow_view"
_DENIED = "allow_create_engine", "allow_search_indices", "allow_fine_tuning", "is_blocking"


def routes(site: Site) -> list[Route]:
    started = datetime.now(UTC).replace(microsecond=0)
    created, context = int(started.timestamp()), site.door.context
    permission = {"id": "modelperm-brim", "object": "model_permission", "created": created}
    permission |= dict.fromkeys(_GRANTED, True) | dict.fromkeys(_DENIED, False)

    def card(name: str) -> Json:
        adapter = site.door.adapters.named.get(name)
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "vllm",  # clients read this to learn which extra fields they may send
            "root": adapter.path if adapter else site.options.model,
            "parent": site.model_names[0] if adapter else None,
            "max_model_len": None if adapter else context,
            "permission": [permission | {"organization": "*", "group": None}],
            "type": "model",
            "display_name": name,
            "created_at": started,
            "lifecycle": "active",
            "max_input_tokens": context,
        }

    async def listed(call: Call) -> Json:
        names = *site.model_names, *site.door.adapters.named
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return {"object": "list", "data": list(map(card, names))} | page

    async def one(call: Call) -> Json:
        site.check_model(call.id)
        return card(call.id)

    return [
        Get("/v1/models", "The names that requests may use.", listed),
        Get("/v1/models/{id}", "One of them.", one),
    ]
