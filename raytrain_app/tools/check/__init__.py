"""`raytrain check`: tests the hardware, a layout and the storage on a narrow random copy of the model."""
