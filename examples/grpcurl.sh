#!/usr/bin/env bash
# Packs the values 1, 2, 3, 4 into two bytes, 0x12 0x34. JSON carries bytes in base64.
grpcurl -plaintext -d '{
  "header": {"info": {"scheme": {"uint4": {}}, "tensor": {"dtype": "DATA_TYPE_U8", "shape": [4]}}},
  "chunks": [{"part": "values", "data": "AQIDBA=="}]
}' "${1:-127.0.0.1:50051}" quantd.v1.Quantizer/Quantize
