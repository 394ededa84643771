from django.db import models


class Album(models.Model):
    cover = models.FileField(default="blank.png")


class Photo(models.Model):
    album = models.ForeignKey(Album, models.CASCADE, null=True)
    image = models.FileField(upload_to="photos/%Y", max_length=40)
    note = models.TextField()


class Portrait(Photo):
    thumbnail = models.FileField()


class Snap(Photo):
    class Meta:
        proxy = True
