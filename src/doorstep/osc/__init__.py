"""The OpenStackClient plugin: `openstack network channel ...`."""
