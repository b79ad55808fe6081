"""Files on a disk or in object storage: locations, uploads, retries and manifests."""
