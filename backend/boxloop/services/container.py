"""Constructs a process's services on first use. Pipeline steps receive only the ones that they need."""

from functools import cached_property

from boxloop.label_studio.client import LabelStudioClient
from boxloop.label_studio.downloads import Downloader
from boxloop.services.clicks import ClickService
from boxloop.services.images import ImageStore
from boxloop.services.models import ModelCache
from boxloop.settings import Settings
from boxloop.storage.data_directory import DataDirectory


class Services:
    def __init__(self, settings: Settings, worker_index: int = 0) -> None:
        self.settings = settings
        self.data = DataDirectory(settings)
        self.models = ModelCache(self.data, worker_index)

    @cached_property
    def client(self) -> LabelStudioClient:
        return LabelStudioClient(self.settings.label_studio_url, self.settings.token)

    @cached_property
    def clicks(self) -> ClickService:
        return ClickService(self.data, self.models)

    @cached_property
    def image_store(self) -> ImageStore:
        return ImageStore(lambda: Downloader(self.client), self.data.open_cache("images"))
