"""Operations that treat shards of pandas frames as one frame, and give what pandas would."""
