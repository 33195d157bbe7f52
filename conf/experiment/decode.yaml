name: decode
