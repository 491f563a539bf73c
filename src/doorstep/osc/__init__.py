"""This plugin adds `openstack network channel ...` to OpenStackClient."""
