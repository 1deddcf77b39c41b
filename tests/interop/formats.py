"""The messages of `messages.go`, as our client writes and reads them."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from tidings.client.committed import decode_batch, read_committed


def _line_class():
    kinds = descriptor_pb2.FieldDescriptorProto
    fields = [
        {"name": "uuid", "number": 1, "type": kinds.TYPE_BYTES},
        {"name": "text", "number": 2, "type": kinds.TYPE_STRING},
    ]
    pool = descriptor_pool.DescriptorPool()
    pool.Add(
        descriptor_pb2.FileDescriptorProto(
            name="line.proto", syntax="proto3", message_type=[{"name": "Line", "field": fields}]
        )
    )
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Line"))


Line = _line_class()
_FORMS = {
    "json": (dict, lambda text: {"text": text}, lambda message: message["text"]),
    "csv": (list, lambda text: [text], lambda message: message[0]),
    "protobuf": (Line, lambda text: Line(text=text), lambda message: message.text),
}


def messages_of(framing, texts):
    return list(map(_FORMS[framing][1], texts))


async def committed_texts(client, spec, framing):
    kind, _, text_of = _FORMS[framing]
    batches = [batch async for batch in read_committed(client, spec)]
    return [text_of(each) for batch in batches for each in decode_batch(spec, batch, kind)]
