"""The service as a stock gRPC client sees it."""

import queue

import grpc

from quantd._schema import message_class


def own_channel(address):
    """With a connection that no other channel shares."""
    return grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])


def open_stream(channel):
    """A Quantize stream: a function that sends a message, and the replies."""
    outbox = queue.SimpleQueue()
    request, response = message_class("QuantizeRequest"), message_class("Response")
    method = channel.stream_stream(
        "/quantd.v1.Quantizer/Quantize", request.SerializeToString, response.FromString
    )
    return lambda **fields: outbox.put(request(**fields)), method(iter(outbox.get, None))
