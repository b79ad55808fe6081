"""Models that read images. `ModelSource` marks their configs, so that whatever builds or feeds one can tell."""

READING = "raytrain_image_reading"  # the attribute of a config that says how its images are prepared
