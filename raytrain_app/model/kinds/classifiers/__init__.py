"""Classifiers: encoders such as BERT, decoders with a head on their last token, and image models such as ResNet."""
