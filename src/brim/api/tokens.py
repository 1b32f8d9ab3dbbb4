"""POST /tokenize and /detokenize"""

from array import array
from collections.abc import Awaitable

from msgspec import Struct

from brim.api import lazy
from brim.api.routes import Headers, Json, Post, Site
from brim.errors import RequestError
from brim.frontend.params import refuse_unsupported
from brim.inputs.attachments import Rendered
from brim.inputs.chat import Conversation
from brim.outputs.text import pieces


class TokenizeRequest(Struct):
    model: str | None = None
    prompt: str | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool | None = None  # by default for a prompt, and not for messages
    return_token_strs: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[Json] | None = None
    documents: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    chat_template: str | None = None


class DetokenizeRequest(Struct):
    tokens: list[int]
    model: str | None = None


def tokenize(site: Site, body: TokenizeRequest, headers: Headers) -> Awaitable[Json]:
    site.check_model(body.model)
    refuse_unsupported([("chat_template", body.chat_template)])
    text: str | Rendered
    if body.prompt is not None:
        text, special = body.prompt, body.add_special_tokens is not False
    elif body.messages is not None:
        chat = Conversation(
            body.messages,
            body.add_generation_prompt,
            body.continue_final_message,
            body.tools,
            body.documents,
            body.chat_template_kwargs or {},
        )
        text, special = site.dialect.render(chat), bool(body.add_special_tokens)
    else:
        raise RequestError("Give either `prompt` or `messages`.", "prompt")
    return _tokens(site, text, special, bool(body.return_token_strs))


async def _tokens(site: Site, text: str | Rendered, special: bool, named: bool) -> Json:
    ids = await site.door.ids(text, special)
    names = lazy.rows(site.door.tokenizer.backend.id_to_token, ids) if named else None
    return {
        "count": len(ids),
        "max_model_len": site.door.context,
        "tokens": lazy.numbers(ids),
        "token_strs": names,
    }


def count_tokens(site: Site, chat: Conversation, fields: Json) -> Awaitable[Json]:
    """The prompt is made at once, on the caller's thread."""
    prompt = site.dialect.render(chat)

    async def count() -> Json:
        return fields | {"input_tokens": len(await site.door.ids(prompt, add_special_tokens=False))}

    return count()


def detokenize(site: Site, body: DetokenizeRequest, headers: Headers) -> Json:
    site.check_model(body.model)
    site.door.tokenizer.require()
    site.door.check_ids("tokens", body.tokens)
    return {"prompt": lazy.LongText(pieces(site.door.tokenizer, array("i", body.tokens)))}


ROUTES = [
    Post("/tokenize", "A prompt's or a conversation's token ids.", TokenizeRequest, tokenize),
    Post("/detokenize", "The text of token ids.", DetokenizeRequest, detokenize),
]
